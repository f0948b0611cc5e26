"""The paged KV cache: its settings, its creation and its handle."""
