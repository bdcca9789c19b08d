mod fuzz;
mod limits;
mod side;
