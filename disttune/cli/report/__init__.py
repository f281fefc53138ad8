"""`disttune report`: a cache file as one HTML page. Python works out the figures, and the page's script draws them."""
