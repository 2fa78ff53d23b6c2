"""A metric's key in words, for pages and sentences. Files, tables in the terminal and `val.metric` use the key."""

import re

KEY = re.compile(
    r"((?P<data>[^/]+)/)??((?P<split>val|test)/)?("
    r"(?P<mean>score|mean_recall|mean_precision)"
    r"|(?P<way>(text|image)_to_(text|image))/(?P<measure>\w+)"
    r"|(?P<pointer>pointing|fixed_map)(/(?P<boxed>.+))?"
    r"|(zero_shot|labels_(?P<share>[^/]+))/(?P<kind>accuracy|auc|score)(/(?P<part>.+))?)",
    re.DOTALL,
)
COSINES = {
    "positive_mean": "mean cosine of positives (×100)",
    "negative_mean": "mean cosine of negatives (×100)",
    "negative_below_zero": "negatives below zero",
}


def metric_name(key: str) -> str:
    """Such as "text-to-image recall at 5 on photos (val)". A key of an unknown kind stays as it is."""
    if not (found := KEY.fullmatch(key)):
        return key
    name, data, split = _own_name(found), found["data"], found["split"]
    if data:
        return f"{name} on {data} ({split})" if split else f"{name} on {data}"
    return f"{name} on {split}" if split else name


def metric_title(key: str) -> str:
    """The name with a capital, for a heading or a row."""
    name = metric_name(key)
    return name[0].upper() + name[1:] if name != key or key == "score" else key


def _own_name(found: re.Match[str]) -> str:
    if found["mean"]:
        return found["mean"].replace("_", " ")
    if pointer := found["pointer"]:
        name = "hits of the heat maps" if pointer == "pointing" else "hits of the fixed map"
        return f"{name} for {found['boxed']}" if found["boxed"] else name
    if measure := found["measure"]:
        return f"{found['way'].replace('_', '-')} {COSINES.get(measure) or measure.replace('_', ' at ')}"
    if part := found["part"]:
        name = f"{'AUC' if found['kind'] == 'auc' else found['kind']} for {part}"
    else:
        name = "mean AUC" if found["kind"] == "auc" else found["kind"]
    return f"{name} with {found['share']}% of the labels" if found["share"] else name
