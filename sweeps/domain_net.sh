#!/usr/bin/env bash
# The paper's DomainNet table. Usage: sweeps/domain_net.sh DATA_DIR OUTPUT_DIR [more flags for DomainBed's sweep]
source "$(dirname "$0")/common.sh"

paper DomainNet "$@"
