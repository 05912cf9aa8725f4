"""Calls made from BFCL's answer key."""


def reference_calls(task, pick=lambda accepted: accepted[0]):
    """`pick` chooses among the accepted values. An argument that may be left out is given where it can be."""
    calls = []
    for call in task.data["accepted"]:
        declared = call.parameters["properties"]
        values = {key: accepted for key, accepted in call.values.items() if key in declared or "" not in accepted}
        calls.append({"name": call.name, "arguments": _chosen(values, pick)})
    return calls


def _chosen(values, pick):
    given = {key: [option for option in accepted if option != ""] for key, accepted in values.items()}
    return {key: _concrete(pick(accepted), pick) for key, accepted in given.items() if accepted}


def _concrete(value, pick):
    if isinstance(value, dict) and all(isinstance(accepted, list) for accepted in value.values()):
        return _chosen(value, pick)
    return [_concrete(item, pick) for item in value] if isinstance(value, list) else value
