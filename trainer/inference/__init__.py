"""A finished model at work on pictures: predicting their classes, embedding them, and searching them."""
