"""Devices, compilation targets, memory limits and multi-process communication."""
