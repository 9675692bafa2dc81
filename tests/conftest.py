import os

# Libraries that would otherwise report home. Servers that the tests start inherit these.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# A developer's own settings must not reach the servers under test.
for name in [name for name in os.environ if name.startswith("CARPOOL_")]:
    del os.environ[name]
