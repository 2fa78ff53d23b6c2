"""Every use of Ray's private API. Check these first after an upgrade of Ray."""


def machine_cpus() -> float:
    """The CPUs that `ray.init` would count here, container limits included. No public call says so before a start."""
    from ray._private.utils import get_num_cpus

    return get_num_cpus()


def forget_token() -> None:
    """Make Ray read its token and RAY_AUTH_MODE anew. It keeps the first that it read, and has no public reset.

    A private Ray has a token of its own, so a Ray that the same program starts before or after would not answer.
    """
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]  # not in Ray's stub

    AuthenticationTokenLoader.instance().reset_cache()
    Config.initialize("")
