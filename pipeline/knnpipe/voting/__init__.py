"""Neighbours and labels in, predictions out. Nothing here reads or writes."""
