"""What unireco runs on: storage, Ray, MLflow and the terminal. Everything here is private."""

import os

# Libraries read these when they are imported, and every package of ours imports this one first.
# They keep the promise that nothing is contacted but the model hub and the hosts that the user names.
NO_OUTSIDE_CONTACT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",  # Ray reports even that reports are off
}
NO_CHATTER = {
    "HF_HUB_VERBOSITY": "error",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
}

for _name, _value in (NO_OUTSIDE_CONTACT | NO_CHATTER).items():
    os.environ.setdefault(_name, _value)
