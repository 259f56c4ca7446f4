"""Exporting diffusers models: as a diffusers folder, and as a file for ComfyUI."""
