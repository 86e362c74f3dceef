"""Hot loops. Each public function picks the implementation for its device and size."""
