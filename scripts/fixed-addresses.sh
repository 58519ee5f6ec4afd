#!/bin/sh
# Runs a command without address randomisation, if the system allows that. Older sanitizers crash
# at times under a kernel that randomises widely.
if setarch -R true 2>/dev/null; then exec setarch -R "$@"; fi
exec "$@"
