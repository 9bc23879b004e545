"""What changes with a target: genes, cell states and patients, beside ambient RNA. Donors are the replicates."""
