mod flight;
mod model;
mod traces;
