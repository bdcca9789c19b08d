mod fuzz;
mod limits;
mod side;
mod slices;
