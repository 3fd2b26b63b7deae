"""Operators on sequences: masking, recurrent layers and CTC."""
