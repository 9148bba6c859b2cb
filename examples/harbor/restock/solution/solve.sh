#!/bin/bash
curl --silent "http://store/order?$(curl --silent http://store/stock | sed -n 's/ 0$//p')"
