"""The stored form of an ensemble and its intervals. See `format` for the key maps' role.

The first network keeps the keys of format 1, under which `Network.load` finds it. The arrays of
every other part have a prefix.
"""

from typing import Any

from headstart.network import Network
from headstart.network.format import decode_fields, decode_network, encode_fields, encode_network
from headstart.network.model_file import Arrays, Record
from headstart.tables.ensemble import Member
from headstart.tables.intervals import IntervalModel
from headstart.tables.preprocessing.rules import RuleEncoder

# The keys of these maps name arrays.
RULE_KEYS = {
    "source_indices": "rules.source_indices",
    "thresholds": "rules.thresholds",
    "slopes": "rules.slopes",
    "means": "rules.means",
}
_INTERVAL_KEYS = {"coefficients": "coefficients", "sorted_errors": "sorted_errors"}
_INTERVAL_PREFIX = "intervals."


def add_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return `arrays`, with `prefix` before each name."""
    return {prefix + name: array for name, array in arrays.items()}


def select_by_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Invert `add_prefix`, leaving out the `arrays` whose names lack `prefix`."""
    names = [name for name in arrays if name.startswith(prefix)]
    return {name.removeprefix(prefix): arrays[name] for name in names}


def _get_member_prefix(index: int) -> str:
    return f"member{index}." if index else ""


def _encode_rules(rules: RuleEncoder | None) -> Arrays:
    return {} if rules is None else encode_fields(rules, RULE_KEYS)


def _decode_rules(arrays: Arrays) -> RuleEncoder | None:
    return decode_fields(RuleEncoder, arrays, RULE_KEYS) if RULE_KEYS["means"] in arrays else None


def encode_members(members: list[Member]) -> tuple[Record, Arrays]:
    """Return the entries of a model's description for `members`, and their arrays by name."""
    records = []
    arrays: Arrays = {}
    for index, member in enumerate(members):
        record, network_arrays = encode_network(member.network)
        records.append(record)
        arrays |= add_prefix(
            _get_member_prefix(index), network_arrays | _encode_rules(member.rules)
        )
    description = {
        "network": records[0],
        "further_networks": records[1:],
        "member_weights": [member.weight for member in members],
    }
    return description, arrays


def decode_members(description: Record, arrays: Arrays, **options: Any) -> list[Member]:
    """Invert `encode_members`. `options` are passed to the constructor of each `Network`."""
    records = [description["network"], *description.get("further_networks", [])]
    weights = description.get("member_weights", [1.0])
    members = []
    for index, (record, weight) in enumerate(zip(records, weights, strict=True)):
        member_arrays = select_by_prefix(_get_member_prefix(index), arrays)
        network = decode_network(Network, record, member_arrays, **options)
        members.append(Member(network, _decode_rules(member_arrays), weight))
    return members


def encode_intervals(intervals: IntervalModel | None) -> Arrays:
    """Return the arrays of `intervals`, if any, by name."""
    if intervals is None:
        return {}
    arrays = encode_fields(intervals, _INTERVAL_KEYS) | _encode_rules(intervals.rules)
    return add_prefix(_INTERVAL_PREFIX, arrays)


def decode_intervals(arrays: Arrays) -> IntervalModel | None:
    """Invert `encode_intervals`, given all of a model's `arrays`."""
    if not (arrays := select_by_prefix(_INTERVAL_PREFIX, arrays)):
        return None
    return decode_fields(IntervalModel, arrays, _INTERVAL_KEYS, rules=_decode_rules(arrays))
