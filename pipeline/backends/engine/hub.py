"""A hub model's commit, and whether the hub has to be done without."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 4


def find_commit(name: str, revision: str | None, options: Mapping[str, Any]) -> tuple[str | None, bool]:
    """Of a downloaded model, and whether its hub is out of reach. Its library would wait for each file."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, is_offline_mode, try_to_load_from_cache
    from huggingface_hub.errors import HfHubHTTPError

    try:
        if not isinstance(config := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return None, False
        if is_offline_mode() or options.get("local_files_only"):
            return Path(config).parent.name, False
        url = hf_hub_url(name, "config.json", revision=revision)
        with ThreadPoolExecutor(1) as thread:
            asking = thread.submit(get_hf_file_metadata, url, options.get("token"), _PATIENCE_SECONDS)
            import_module("transformers")  # It is needed next, and takes longer than the hub's answer.
            return asking.result().commit_hash, False
    except (HfHubHTTPError, ValueError):  # It has answered, or the name is wrong. Loading says what that means.
        return None, False
    except Exception as error:  # The HTTP client has a kind for each way of failing.
        logger.warning("The hub does not answer (%s), so %s is read as it was downloaded.", type(error).__name__, name)
        return Path(str(config)).parent.name, True
