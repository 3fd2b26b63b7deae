1 |user ann |item a long_name_of_an_item:2
0 |user bob |item a
0 2 |user ann
1 |item b
