mod exchanges;
mod hostile;
mod model;
mod networks;
