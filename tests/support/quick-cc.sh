#!/bin/sh
# PLIANT_CC for the tests that are not about generated code. With this option it compiles in a
# fifth of the time.
exec cc "$@" -Og
