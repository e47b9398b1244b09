"""The stages in order: preflight, data, plan, dispatch, train."""
