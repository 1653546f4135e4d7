#!/usr/bin/env bash
# The paper's VLCS table. Usage: sweeps/vlcs.sh DATA_DIR OUTPUT_DIR [more flags for DomainBed's sweep]
source "$(dirname "$0")/common.sh"

paper VLCS "$@"
