"""Bytes on disk: paths, safetensors files and their checksums."""
