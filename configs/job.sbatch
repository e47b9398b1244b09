#!/bin/bash
{directives}

# The model and data are in the run folder already, so the nodes need no network.
export HF_HUB_OFFLINE=1
# On SIGUSR1, which comes before the time limit, launch saves and requeues this job.
export LAUNCH_SUBMITTED=1
exec {command}
