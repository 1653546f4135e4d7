#!/usr/bin/env bash
# The paper's PACS table. Usage: sweeps/pacs.sh DATA_DIR OUTPUT_DIR [more flags for DomainBed's sweep]
source "$(dirname "$0")/common.sh"

paper PACS "$@"
