"""A study is a sweep or a comparison: its plan, its folder, and its trials on Ray Tune."""
