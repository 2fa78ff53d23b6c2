"""From a source's records to a data set: plan, gate, splits and writer."""
