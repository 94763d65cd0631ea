"""`/v1/responses`, stateless. A request becomes a chat request."""
