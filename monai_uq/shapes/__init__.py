"""Contours and meshes with corresponding vertices, their shape model, and Gaussians over them."""
