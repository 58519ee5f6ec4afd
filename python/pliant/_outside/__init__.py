"""Recording what a traced function reads and writes outside its arguments."""
