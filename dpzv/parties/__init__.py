"""The client loop and the server, as message handlers that know no sockets."""
