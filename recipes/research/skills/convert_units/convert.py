# ruff: noqa: F821
METRES = {"feet": 0.3048, "fathoms": 1.8288, "nautical_miles": 1852, "metres": 1, "kilometres": 1000}

print(round(arguments["value"] * METRES[arguments["from"]] / METRES[arguments["to"]], 6), arguments["to"])
