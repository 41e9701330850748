"""Whether the hub has to be done without."""

import logging

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 4


def is_only_on_disk(name: str, revision: str | None, token: str | None) -> bool:
    """True for a downloaded model whose hub does not answer. Its library would wait for each file in turn."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, is_offline_mode, try_to_load_from_cache
    from huggingface_hub.errors import HfHubHTTPError

    try:
        if is_offline_mode() or not isinstance(try_to_load_from_cache(name, "config.json", revision=revision), str):
            return False
        get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision), token, _PATIENCE_SECONDS)
    except (HfHubHTTPError, ValueError):  # It has answered, or the name is wrong. Loading says what that means.
        return False
    except Exception as error:  # The HTTP client has a kind for each way of failing.
        logger.warning("The hub does not answer (%s), so %s is read as it was downloaded.", type(error).__name__, name)
        return True
    return False
