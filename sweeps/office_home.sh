#!/usr/bin/env bash
# The paper's OfficeHome table. Usage: sweeps/office_home.sh DATA_DIR OUTPUT_DIR [more flags for DomainBed's sweep]
source "$(dirname "$0")/common.sh"

paper OfficeHome "$@"
