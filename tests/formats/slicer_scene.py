"""Run by a Python that has slicer-core, whose VTK is not ours: open a segmentation, correct it, and save it."""

import json
import sys

import numpy as np
import slicer
import vtk
from vtk.util.numpy_support import vtk_to_numpy

source, corrected = sys.argv[1:]
scene = slicer.vtkMRMLScene()
node = scene.AddNode(slicer.vtkMRMLSegmentationNode())
storage = scene.AddNode(slicer.vtkMRMLSegmentationStorageNode())
storage.SetFileName(source)
assert storage.ReadData(node)
segmentation, told = node.GetSegmentation(), []
for number in range(segmentation.GetNumberOfSegments()):
    segment, to_world = segmentation.GetNthSegment(number), vtk.vtkMatrix4x4()
    layer = segment.GetRepresentation("Binary labelmap")
    layer.GetImageToWorldMatrix(to_world)
    values = vtk_to_numpy(layer.GetPointData().GetScalars()).reshape(layer.GetDimensions()[::-1]).T
    voxels = np.argwhere(values == segment.GetLabelValue())
    points = [to_world.MultiplyPoint([*voxel, 1])[:3] for voxel in (voxels + layer.GetExtent()[::2]).tolist()]
    told.append({"name": segment.GetName(), "colour": segment.GetColor(), "points": points})
    if number == 0:
        values[tuple(voxels[0])] = 0
        told[0]["erased"] = points[0]
storage.SetFileName(corrected)
storage.SetCropToMinimumExtent(True)
assert storage.WriteData(node)
print(json.dumps(told))
