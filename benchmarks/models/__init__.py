"""The parts of whole_model.py."""
