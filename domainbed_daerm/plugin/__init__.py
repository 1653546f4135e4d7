"""The only code that touches DomainBed: start-up hook, registration, data bridge, launchers."""
