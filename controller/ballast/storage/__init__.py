"""What Ballast keeps in ConfigMaps: the formats, which are pure, and the CLI's access to them."""
