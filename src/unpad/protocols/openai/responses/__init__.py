"""/v1/responses. A request becomes the equivalent chat, and the reply becomes items."""
