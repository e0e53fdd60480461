"""What every process needs: start-up, logging and control of malloc."""
