# The exporters on other hosts. Prometheus and the relay see a change at once; see docs/clusters.md.
# Under `trainmon up`, put such a file in the data directory's targets/.
#
# - targets: ["node1:9400", "node2:9400"]
