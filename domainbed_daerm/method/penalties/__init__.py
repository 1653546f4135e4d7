"""The penalties between the features of domains, as DomainBed defines them, without a loop over pairs."""
