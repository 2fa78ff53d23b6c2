"""The dual encoder: its towers, its inputs and its folder."""
