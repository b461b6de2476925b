"""Each job's `train.py`. It calls the function that the test chose as its script."""

import base64
import json
import os
import pickle
import sys

if __name__ == "__main__":
    settings = json.loads(os.environ["TOY"])
    sys.path.insert(1, settings["checkout"])
    pickle.loads(base64.b64decode(settings["script"]))()
