"""Everything that touches Ray: the session, placement, actor shells and the Serve app."""
