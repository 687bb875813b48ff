"""Normals and sizes of closed contours and meshes.

Vertices are (B, V, D). Cells are (F, D) vertex indices: counter-clockwise edges in 2D, outward triangles in 3D.
"""

import torch


def ring_cells(num_vertices: int, num_rings: int = 1) -> torch.Tensor:
    """Return the edges (F, 2) of closed contours of ``num_vertices`` each, stored one after another."""
    rings = torch.arange(num_rings * num_vertices).view(num_rings, num_vertices)
    return torch.stack([rings, rings.roll(-1, dims=1)], dim=-1).view(-1, 2)


def area_vectors(vertices: torch.Tensor, cells: torch.Tensor) -> torch.Tensor:
    """Return each vertex's outward normal times its share of the outline (B, V, D): the enclosed size's gradient."""
    dims = vertices.shape[-1]
    sides = vertices[:, cells[:, 1:]] - vertices[:, cells[:, :1]]
    if dims == 2:
        outward = torch.stack([sides[:, :, 0, 1], -sides[:, :, 0, 0]], dim=-1)
    else:
        outward = torch.linalg.cross(sides[:, :, 0], sides[:, :, 1]) / 2
    return torch.zeros_like(vertices).index_add(1, cells.flatten(), outward.repeat_interleave(dims, dim=1)) / dims


def vertex_normals(vertices: torch.Tensor, cells: torch.Tensor) -> torch.Tensor:
    """Return the outward unit normals, (B, V, D)."""
    return torch.nn.functional.normalize(area_vectors(vertices, cells), dim=-1)


def enclosed_size(vertices: torch.Tensor, cells: torch.Tensor) -> torch.Tensor:
    """Return the area of contours or the volume of meshes, (B,)."""
    centred = vertices - vertices.mean(dim=1, keepdim=True)
    return (centred * area_vectors(centred, cells)).sum(dim=(1, 2)) / vertices.shape[-1]
