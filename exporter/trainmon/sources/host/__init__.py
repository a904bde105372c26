"""The processes, memory and disks of runs. The rest of the host is node_exporter's job."""
