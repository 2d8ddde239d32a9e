"""The Flower server side: strategies, the loop, unlearners and the commit pipeline."""
