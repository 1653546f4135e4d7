"""The only code that imports DomainBed: start-up hook, registration and bridge."""
