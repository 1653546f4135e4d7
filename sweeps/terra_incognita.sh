#!/usr/bin/env bash
# The paper's TerraIncognita table. Usage: sweeps/terra_incognita.sh DATA_DIR OUTPUT_DIR [more flags for DomainBed's sweep]
source "$(dirname "$0")/common.sh"

paper TerraIncognita "$@"
