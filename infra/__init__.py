"""What unireco runs on: storage, Ray, MLflow and the terminal. Everything here is private."""
