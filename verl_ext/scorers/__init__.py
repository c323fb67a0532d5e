"""The frozen scoring models that tasks declare, their hosts, and the clients with which episodes call them."""
