"""An export behind the Open Inference Protocol. `server` needs the extra `forerec[serve]`."""
